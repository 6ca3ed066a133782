"""`subitizing`: many layouts of small counts, to measure a model as one would a person."""

from dataclasses import replace

from dataset_builder.designs.design import Design

DESIGN = Design(name="subitizing", counts="1-12, 16, 20, 25, 32", layouts_per_count=20, gap=22)
CONFIG = replace(
    DESIGN.build_config(stream="subitizing"),
    description="small counts, 20 layouts each",
    default_fingerprint="41669ef3d8ec3400",
)
