"""The base class of typed settings."""

import reprlib
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hdgan.runtime.errors import UserError

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """Immutable and self-validating; an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validate plain data that came from `source`, a file or a phrase for the error message."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            key = ".".join(map(str, details["loc"]))
            reason = details["msg"].removeprefix("Value error, ")
            actual = "" if isinstance(details["input"], dict) else f" (got {reprlib.repr(details['input']):.80})"
            raise UserError(f"{source}: {key}{': ' if key else ''}{reason}{actual}") from None
