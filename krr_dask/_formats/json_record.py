"""Records that are stored as JSON."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict

#: JSON cannot spell NaN or infinity, so they are stored as null.
Number = float | None


def plain(value: Any) -> Any:
    """JSON data without NaN or infinity."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonRecord(BaseModel):
    """Keys that a later release added are passed over, unless a record forbids them."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_json(self) -> dict[str, Any]:
        """Without the optional keys that were not given."""
        return plain(self.model_dump(exclude_unset=True))
