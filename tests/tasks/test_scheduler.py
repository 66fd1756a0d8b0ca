from hypothesis import given, settings
from hypothesis import strategies as st

from mlxcel.tasks.generation.scheduler import Scheduler, Sequence

PAGE = 4


def queued(scheduler, tokens, **options):
    scheduler.add(sequence := Sequence(list(tokens), len(tokens) - 1, **options))
    return sequence


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.commit(chunk)
        if chunk.outputs:
            chunk.sequence.tokens.append(0)
    return [(chunk.start, chunk.stop) for chunk in chunks]


def served(scheduler, tokens, **options):
    sequence = queued(scheduler, tokens, **options)
    step(scheduler)
    scheduler.remove(sequence)
    return sequence.reused


def test_a_long_prompt_shares_each_step_with_those_decoding():
    scheduler = Scheduler(100, PAGE, step_tokens=8)
    queued(scheduler, [1, 2, 3])
    assert step(scheduler) == [(0, 3)]
    queued(scheduler, range(10, 26))
    assert [step(scheduler) for _ in range(3)] == [
        [(3, 4), (0, 7)],
        [(4, 5), (7, 14)],
        [(5, 6), (14, 16)],
    ]


def test_whole_pages_of_a_prefix_are_reused():
    scheduler = Scheduler(100, PAGE)
    assert served(scheduler, range(12)) == 0
    assert served(scheduler, range(14)) == 12
    assert served(scheduler, range(12)) == 8  # the last token must run, for its logits
    assert served(scheduler, [*range(6), 99, *range(7, 14)]) == 4
    assert served(scheduler, range(4, 14)) == 0  # the same pages, after another start
    assert served(scheduler, range(14), may_reuse=False) == 0


def test_identical_prompts_that_arrive_together_are_computed_once():
    scheduler = Scheduler(100, PAGE)
    sequences = [queued(scheduler, range(10)) for _ in range(3)]
    assert step(scheduler) == [(0, 10)]
    assert step(scheduler) == [(10, 11), (8, 10), (8, 10)]
    assert [sequence.reused for sequence in sequences] == [0, 8, 8]


def test_eviction_takes_the_end_of_the_least_recent_text():
    scheduler = Scheduler(5, PAGE)
    served(scheduler, range(9))
    served(scheduler, range(100, 109))
    served(scheduler, range(200, 205))
    assert served(scheduler, range(9)) == 4


texts = st.lists(st.integers(0, 1), min_size=1, max_size=20)
requests = st.tuples(texts, st.integers(1, 12), st.integers(0, 15), st.none() | st.integers(0, 30))


@settings(max_examples=400)
@given(st.lists(requests, min_size=1, max_size=10), st.integers(8, 14), st.integers(1, 24))
def test_every_sequence_finishes_and_only_ever_sees_its_own_history(plan, pages, budget):
    """The cache is simulated: each slot holds the whole prefix that was computed into it."""
    scheduler, cache, targets = Scheduler(pages, PAGE, budget), {}, {}
    for now in range(2000):
        for prompt, new, arrives, leaves in plan:
            if arrives == now:
                targets[queued(scheduler, prompt)] = len(prompt) + new, leaves
        chunks = scheduler.schedule()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= budget
        assert chunks or not targets

        def slot(sequence, position):
            return sequence.pages[position // PAGE], position % PAGE

        for chunk in chunks:
            assert chunk.start < chunk.stop
            for position in range(chunk.start, chunk.stop):
                cache[slot(chunk.sequence, position)] = chunk.sequence.tokens[: position + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for position in range(chunk.stop):
                assert cache[slot(sequence, position)] == sequence.tokens[: position + 1]
            scheduler.commit(chunk)
            if chunk.outputs:
                assert list(chunk.outputs) == [len(sequence.tokens) - 1]
                sequence.tokens.append(len(sequence.tokens) % 2)
        for sequence, (length, leaves) in list(targets.items()):
            if len(sequence.tokens) == length or leaves == now:
                scheduler.remove(sequence)
                del targets[sequence]
        if now > 15 and not targets:
            break
    assert not targets
    assert scheduler.pool.in_use == 0
