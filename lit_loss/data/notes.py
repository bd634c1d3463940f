"""What became of records that the user should hear of, counted so that each finding is said once."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    counts: dict[str, int] = field(default_factory=dict)  # the records that each finding applies to
    first_places: dict[str, str] = field(default_factory=dict)
    unread_keys: list[str] = field(default_factory=list)

    def add(self, finding: str, place: str) -> None:
        self.counts[finding] = self.counts.get(finding, 0) + 1
        self.first_places.setdefault(finding, place)

    def warnings(self) -> dict[str, str]:
        """The text of a warning for each finding."""
        return {
            finding: f"In {count:,} record{'s' * (count > 1)} (first: {self.first_places[finding]}), {finding}."
            for finding, count in self.counts.items()
        }
