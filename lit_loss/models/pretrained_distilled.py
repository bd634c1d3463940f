"""A pretrained Hugging Face causal model that learns from another."""

from typing import Any

from lit_loss.data import TextDataModule
from lit_loss.mixins.distillation import DistillationMixin
from lit_loss.models.hugging_face.source import checked_arguments, plain_arguments
from lit_loss.models.pretrained_causal import PretrainedCausalLM
from lit_loss.network import FrozenReference

_LOADING = ("dtype", "attn_implementation", "revision", "trust_remote_code", "from_pretrained_kwargs", "multimodal")


class PretrainedDistilledLM(DistillationMixin, PretrainedCausalLM):
    """``PretrainedCausalLM`` with ``DistillationMixin``. Only a run that computes the loss loads the teacher.

    Args:
        model_name: The student's name or folder, which must also hold its tokenizer.
        teacher_name: The name or folder of a causal model, or of an adapter, with the same tokenizer.
        teacher_kwargs: How to load the teacher, as for ``PretrainedCausalLM``: ``dtype``, ``attn_implementation``,
            ``revision``, ``trust_remote_code``, ``from_pretrained_kwargs`` and ``multimodal``. It takes none of these
            from the student.
    """

    def __init__(
        self, model_name: str, *, teacher_name: str, teacher_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        model_name, teacher_name = str(model_name), str(teacher_name)
        if unknown := [name for name in teacher_kwargs or () if name not in _LOADING]:
            raise ValueError(f"teacher_kwargs cannot hold {unknown[0]}. It takes {', '.join(_LOADING)}.")
        if given := (teacher_kwargs or {}).get("from_pretrained_kwargs"):  # a config object would not load again
            teacher_kwargs = {
                **(teacher_kwargs or {}),
                "from_pretrained_kwargs": plain_arguments(checked_arguments(given)),
            }
        super().__init__(model_name=model_name, teacher=None, **kwargs)
        self.teacher_name, self.teacher_kwargs = teacher_name, dict(teacher_kwargs or {})

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "predict" and self.teacher is None:
            self.teacher = self._loaded_teacher()

    def _loaded_teacher(self) -> PretrainedCausalLM:
        teacher = PretrainedCausalLM(self.teacher_name, router_loss_weight=0.0, **self.teacher_kwargs)
        data = getattr(self.trainer, "datamodule", None)
        teacher._check_length(data if isinstance(data, TextDataModule) else None)
        columns = [model.net.config.get_text_config().vocab_size for model in (self, teacher)]
        if self.vocab_size is None and columns[0] != columns[1]:
            tokenizers = [model._known_tokenizer() for model in (self, teacher)]
            if None not in tokenizers:  # or nothing says that the further columns are padding
                self.vocab_size = min(max(tokenizers[0].get_vocab().values()) + 1, columns[0])
        if self.vocab_size is not None:
            teacher.vocab_size = min(self.vocab_size, columns[1])
        FrozenReference(teacher.requires_grad_(False)).check_vocabulary(self)
        return teacher
