from levsgl.display.prefix_tree import build_prefix_tree
from tests.support.data import QUESTIONS, STATE, build_nouls


def iter_nodes_with_prompts(node, prefix=()):
    prompt = (*prefix, *node.tokens)
    yield node, prompt
    for child in node.children:
        yield from iter_nodes_with_prompts(child, prompt)


def test_prefix_tree_matches_prompts_and_computed_token_count(tiny_decider):
    tiny_decider.system_one(STATE, QUESTIONS)
    result = tiny_decider.system_one(STATE, QUESTIONS | build_nouls(300))
    [root] = build_prefix_tree(result.trace.waves[0])
    nodes = list(iter_nodes_with_prompts(root))
    assert {node.branch.name: prompt for node, prompt in nodes if node.branch} == {
        branch.name: (*branch.prefix, *branch.suffix) for branch in result.trace.branches
    }
    assert root.format_token_counts() == f"{len(root.tokens)} tokens, cached"
    assert sum(node.computed_token_count for node, _ in nodes) == result.usage.x_computed_tokens
    assert len(result.trace._repr_html_()) < 400_000
