"""What became of records that the user should hear of, counted so that each finding is said once."""

from dataclasses import dataclass, field

_MOST_UNREAD_KEYS = 20


class Findings:
    """Those of one record. Each is a clause that completes "In 3 records, ..."."""

    def __init__(self) -> None:
        self.texts: dict[str, None] = {}
        self.unread_keys: set[str] = set()

    def add(self, finding: str) -> None:
        self.texts[finding] = None


@dataclass
class Notes:
    """Those of a source, as plain values that its cache keeps."""

    counts: dict[str, int] = field(default_factory=dict)  # the records that each finding applies to
    first_places: dict[str, str] = field(default_factory=dict)
    unread_keys: list[str] = field(default_factory=list)

    def add(self, finding: str, place: str) -> None:
        self.counts[finding] = self.counts.get(finding, 0) + 1
        self.first_places.setdefault(finding, place)

    def add_all(self, findings: Findings, place: str) -> None:
        for finding in findings.texts:
            self.add(finding, place)
        if not findings.unread_keys.issubset(self.unread_keys):
            self.unread_keys = sorted({*self.unread_keys, *findings.unread_keys})[:_MOST_UNREAD_KEYS]

    def warnings(self) -> dict[str, str]:
        """The text of a warning for each finding."""
        return {
            finding: f"In {count:,} record{'s' * (count > 1)} (first: {self.first_places[finding]}), {finding}."
            for finding, count in self.counts.items()
        }
