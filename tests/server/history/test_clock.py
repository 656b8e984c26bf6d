from glideway.server.history.clock import DOUBT_SECONDS, Belief, advance

FORTY_DAYS = 40 * 86400


def test_small_steps_and_steps_back_are_believed_at_once():
    assert advance(Belief(1000), 1, 1300) == Belief(1300)
    assert advance(Belief(1000), 1, 5) == Belief(5)


def test_a_jump_that_is_taken_back_was_never_believed():
    during = advance(advance(Belief(1000), 1, FORTY_DAYS), 3, FORTY_DAYS + 3)
    assert during == Belief(1004, doubted=3)
    assert advance(during, 1, 1005) == Belief(1005)


def test_a_jump_that_lasts_is_believed_in_the_end():
    belief = advance(Belief(0), 0, FORTY_DAYS)
    belief = advance(belief, DOUBT_SECONDS - 1, FORTY_DAYS + DOUBT_SECONDS - 1)
    assert belief.time == DOUBT_SECONDS - 1
    assert advance(belief, 1, FORTY_DAYS + DOUBT_SECONDS) == Belief(FORTY_DAYS + DOUBT_SECONDS)
