"""The hooks that `levsgl launch` installs in SGLang's process."""
