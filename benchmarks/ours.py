"""A shape's model as an experiment of ours. It takes the same flags as `stock.Stock`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarks import child
from benchmarks.shape import Shape
from brainformer_pax.blocks.spec import ModelSpec
from brainformer_pax.training.experiment import Experiment, register_experiment


@register_experiment
class Ours(Experiment):
    """SHAPE holds fields of `Shape`. Its vocabulary may be larger than the tokenizer's."""

    SHAPE: Mapping[str, Any] = {}

    def validate(self) -> None:
        child.note_imports_done()
        super().validate()

    def check_settings(self) -> None:
        shape = Shape(**self.SHAPE)
        self.BLOCK, self.REPEATS = shape.spec.block, shape.spec.repeats
        self.BATCH_SIZE, self.SEQ_LEN = shape.batch, shape.length
        super().check_settings()

    def model_spec(self) -> ModelSpec:
        spec = super().model_spec()
        return dataclasses.replace(spec, vocab_size=max(spec.vocab_size, Shape(**self.SHAPE).vocab))

    def train_programs(self) -> list[Any]:
        return [child.taking_turns(program) for program in super().train_programs()]
