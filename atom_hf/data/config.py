"""The settings that say how to read a source. Every job that reads data takes them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from atom_hf.validation import Many

SampleBy = Literal["file", "paragraph", "line"]
OF_HUB_DATA = "of a hub data set"


class ReadingConfig(BaseModel):
    """How to read the data"""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    text_column: str | None = Field(None, description="the column that holds plain text")
    prompt_column: Many[str] | None = Field(None, description="map a sheet's columns")
    response_column: str | None = Field(None, description="map a sheet's columns")
    sample_by: SampleBy | None = Field(None, description="a document is a file, paragraph or line")
    encoding: str | None = Field(None, description="of text files (default: utf-8)")
    exclude: Many[str] | None = Field(None, description="leave out records that hold any of these")
    dataset_config: str | None = Field(None, description=OF_HUB_DATA)
    dataset_split: str | None = Field(None, description=OF_HUB_DATA)
    dataset_revision: str | None = Field(None, description=OF_HUB_DATA)

    def source_defaults(self) -> dict[str, object]:
        """By the names that a source's own mapping has for them."""
        names = ReadingConfig.model_fields
        return {name.removeprefix("dataset_"): getattr(self, name) for name in names}
