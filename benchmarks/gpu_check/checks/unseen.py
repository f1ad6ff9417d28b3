"""Is memory that no cap can see charged once, and never given away?"""

from gpu_check import steps
from gpu_check.assumed import SLACK_MB

MARGIN_MB = 256
REFUSED_AFTER_S = 1.5


def check(bench, library):
    neighbour, holder = bench.warm_task(), bench.task(library)
    spare_mb, before_mb = bench.spare_mb(), bench.card.used_mb()
    kept_mb = min(4096, spare_mb // 3)
    lease_mb = kept_mb * 3 // 2

    holder(steps.enter, lease_mb)
    holder(steps.use, "start")
    bench.expect(holder(steps.keep, kept_mb), "the holder ran out inside its lease")
    holder(steps.leave)
    card_mb = bench.card.used_mb() - before_mb
    # What it should cost, from the card's figure alone. A context costs at least its default.
    due_mb = max(card_mb, kept_mb + bench.context_mb)
    bench.note(kept_mb=kept_mb, card_mb=card_mb)

    # This fits only if a recall takes the rest of the holder's grant, and the rest counts once.
    beside = neighbour(steps.fill_lease, spare_mb - due_mb - MARGIN_MB, 5)
    bench.expect_filled(beside, "a neighbour that fits beside the kept memory")
    books = bench.settled_books()
    charged_mb = books["charges_mb"].get(holder.pid, 0)
    bench.note(charged_mb=charged_mb, stranger_mb=books["stranger_mb"], recalls=books["recalls"])
    bench.expect(charged_mb >= kept_mb, "the holder is not charged for what it keeps")
    counted_mb = charged_mb + books["stranger_mb"]
    bench.expect(counted_mb <= due_mb + MARGIN_MB + SLACK_MB, "it is counted more than once")

    too_much_mb = spare_mb - due_mb + kept_mb // 2
    given_away = neighbour(steps.fill_lease, too_much_mb, REFUSED_AFTER_S).granted
    bench.note(given_away=given_away)
    bench.expect(not given_away, "the kept memory was granted to a neighbour")

    bench.end_task(holder)
    after = neighbour(steps.fill_lease, too_much_mb)
    bench.note(wait_for_retirement_ms=after.wait_ms)
    bench.expect_filled(after, "the neighbour, once the holder was idle,")
