"""Reads the prompts that a result's trace recorded."""


def get_prompt_ids(result, index=0):
    branch = result.trace.branches[index]
    return [*branch.prefix, *branch.suffix]
