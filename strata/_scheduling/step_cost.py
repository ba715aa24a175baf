"""How many prompt rows a step should take while replies wait for it."""

from bisect import bisect

FEWEST_ROWS = 32  # fewer would make no pause noticeably shorter
LONGEST_PAUSE = 0.25  # seconds; a reader takes a longer gap between two tokens for a stall
WORTH_DOUBLING = 1.25  # the gain in rate for which a step may be twice as long, whatever the pause


class StepCost:
    """The measured time of prompt steps, kept for each power of two of rows.

    With offloaded experts a step costs a pass over the missing ones, however few rows it has. Cutting it to
    fit a pause would then shorten no pause, and only slow the prompt. So a step is as long as fits the pause,
    and beyond that it grows for as long as that makes it clearly faster for each row.
    """

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, float]] = {}  # rows and seconds, by the rows' bit length

    def note(self, rows: int, seconds: float) -> None:
        if rows >= FEWEST_ROWS // 2:
            self._latest[(rows - 1).bit_length()] = rows, seconds

    def rows_beside_streams(self, most: int) -> int:
        rows = FEWEST_ROWS
        while self._latest and rows < most and self._is_better_doubled(rows):
            rows *= 2
        return min(rows, most)

    def _is_better_doubled(self, rows: int) -> bool:
        if self._seconds(2 * rows) <= LONGEST_PAUSE or self._gain(rows) >= WORTH_DOUBLING:
            return True
        # A pass costs more as rows bring in experts, until all are in. So a guess past the longest step so
        # far is too gloomy, and the next size gets one try if the last doubling paid.
        size = (rows - 1).bit_length()
        is_untried = size in self._latest and size + 1 not in self._latest
        return is_untried and (size == min(self._latest) or self._gain(rows // 2) >= WORTH_DOUBLING)

    def _gain(self, rows: int) -> float:
        return 2 * self._seconds(rows) / max(self._seconds(2 * rows), 1e-9)

    def _seconds(self, rows: int) -> float:
        """On the line through the two nearest measurements. With only one, in proportion to it."""
        points = [(0, 0.0), *sorted(self._latest.values())]
        after = min(bisect(points, (rows, 0.0)), len(points) - 1)
        if after == 1 and len(points) > 2:
            after = 2
        (x0, y0), (x1, y1) = points[after - 1 : after + 1]
        return max(0, y0 + max(0, y1 - y0) * (rows - x0) / (x1 - x0))
