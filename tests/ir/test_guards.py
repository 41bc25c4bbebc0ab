"""Recording guards, and solving their equations."""

from roundel.ir import Symbol
from roundel.ir.dims import ceil_div, minimum, substitute
from roundel.ir.guards import ShapeEnv, assume_at_most, assume_equal, must_be_at_most, must_equal

SYMBOLS = Symbol("n", 64), Symbol("past", 64), Symbol("total", 64)
N, PAST, TOTAL = (symbol.dim for symbol in SYMBOLS)


def solved(*equations, scope=""):
    env = ShapeEnv(SYMBOLS)
    with env.active():
        with env.scope(scope):
            assert all(must_equal(a, b) for a, b in equations)
        env.solve()
    return env


def test_only_what_is_in_doubt_is_recorded():
    env = ShapeEnv(SYMBOLS)
    with env.active(), env.scope("") as scope:
        assert all([must_be_at_most(0, N), must_equal(N + PAST, PAST + N), must_equal(3, 3)])
        assert not any([must_be_at_most(N + 1, 0), must_equal(N, N + 1), must_equal(2, 3)])
        for low, high in (3, N + 1), (2 * N, 896), (2, N):
            assert must_be_at_most(low, high)
    assert list(map(str, scope.guards.values())) == ["n >= 2", "n <= 448"]


def test_nothing_is_assumed_that_no_code_will_check():
    assert not assume_equal(N, PAST)
    env = ShapeEnv(SYMBOLS)
    with env.active():
        assert not assume_at_most(1, N)
        with env.scope(""):
            assert assume_at_most(1, N)
            assert not assume_at_most(N, 8), "it is false of the hint"
        assert assume_at_most(1, N)


def test_a_sum_replaces_the_symbol_that_equals_it():
    assert solved((TOTAL, PAST + N)).replacements == {SYMBOLS[2]: PAST + N}


def test_replacements_follow_each_other():
    env = solved((TOTAL, PAST), (PAST, N), (N, 5))
    assert [substitute(dim, env.replacements) for dim in (N, PAST, TOTAL)] == [5, 5, 5]


def test_a_feature_pyramid_gets_equal_sizes():
    with solved((2 * ceil_div(N, 32), ceil_div(N, 16)), (minimum(PAST, 448), PAST)).active():
        assert ceil_div(N, 16) == 2 * ceil_div(N, 32)
        assert minimum(PAST, 448) == PAST


def test_a_branch_that_may_not_run_fixes_no_size():
    assert solved((N, 576), scope="branch").replacements == {}
