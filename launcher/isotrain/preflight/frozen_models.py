"""Tries a small copy of the task's teacher, as the student's is tried."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from isotrain.config.schema import Config
from isotrain.data.rows import PreparedData
from isotrain.data.settings import settle_seq_len
from isotrain.model.description import ModelDescription
from isotrain.model.frozen import (
    about_teacher,
    check_tokens,
    describe_teacher,
    of_teacher,
    teacher_options,
)
from isotrain.model.rotary import switch_length
from isotrain.model.skeleton import build_skeleton
from isotrain.model.weights import InitialWeights
from isotrain.preflight.probes.attention_route import Attention, choose_attention
from isotrain.preflight.probes.head import proven_head
from isotrain.preflight.probes.row_isolation import check_rows, keeps_examples_apart, probe_model
from isotrain.preflight.probes.splits import check_split
from isotrain.runtime.job import ModelFacts, TeacherFacts
from isotrain.support.errors import UserError


@dataclass(frozen=True)
class TriedTeacher:
    description: ModelDescription
    skeleton: Any
    probe: Any
    head: dict[str, float]
    attention: Attention

    @property
    def facts(self) -> TeacherFacts:
        return TeacherFacts(self.description.options, self.head, self.attention.route)

    @property
    def keeps_examples_apart(self) -> bool:
        return keeps_examples_apart(self.probe) and self.attention.leak is None

    def problems(self, config: Config, data: PreparedData, student: ModelDescription) -> list[str]:
        """Why it cannot read these rows on this layout."""
        teacher = self.description
        with about_teacher(teacher.options):
            settle_seq_len(replace(config.data, seq_len=data.longest), teacher.config, None)
        found = check_split(self.skeleton, teacher, config)
        found += check_rows(self.probe, teacher.name, config, data)
        found += self.attention.problems(teacher.name, data.segmented)
        # Only such a student's batches say where their padding starts.
        switch = None if switch_length(student.config) else switch_length(teacher.config)
        if switch and data.longest > switch:
            found.append(
                f"Past {switch:,} tokens its positions change with a row's length, and the "
                f"student's do not. Set data.seq_len={switch} or less."
            )
        return of_teacher(teacher.options, found)

    def with_weights(self) -> tuple["TriedTeacher", list[str]]:
        """Download and check its weights. Also returns the notes on them."""
        description = self.description
        with about_teacher(description.options):
            if untie := InitialWeights(description, 0).stored_apart():
                options = replace(description.options, untie=untie)
                description = replace(description, options=options)
            notes = InitialWeights(description, 0).check()
        return replace(self, description=description), of_teacher(description.options, notes)


def try_teacher(config: Config, student: ModelDescription, facts: ModelFacts) -> TriedTeacher:
    """`facts` are the student's. A plan reads no tokenizer."""
    teacher = describe_teacher(teacher_options(config), with_tokenizer=not facts.planning)
    if not facts.planning:
        check_tokens(student, teacher)
    with about_teacher(teacher.options):
        skeleton, probe = build_skeleton(teacher), probe_model(teacher)
        head = proven_head(probe, teacher.task)
        if isinstance(head, str):
            raise UserError(f"Its logits cannot be taken in chunks, since {head}. Use another.")
        facts = replace(facts, attention=skeleton.config._attn_implementation)
        attention = choose_attention(probe, teacher, config, facts)
    return TriedTeacher(teacher, skeleton, probe, asdict(head), attention)
