"""The `levsgl` command. Each module adds its arguments cheaply, and imports the rest to run."""
