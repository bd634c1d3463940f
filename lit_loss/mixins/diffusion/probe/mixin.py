"""When a denoiser is probed, on which rows, and how the ranks stay in step through it."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_loss.functional.documents import number_documents
from lit_loss.loops.attach import current_run, trainer_of
from lit_loss.mixins.diffusion.hooks import NoiseHooks
from lit_loss.mixins.diffusion.noise import HostBatch
from lit_loss.mixins.diffusion.probe.rows import Rows, Use, made_up_batch
from lit_loss.mixins.diffusion.probe.trials import Check, Differences, Trials
from lit_loss.mixins.diffusion.probe.verdicts import Agenda, is_grave, is_leak, verdicts
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.mixins.wrapped import is_used_by, is_wrapped_argument, share_option
from lit_loss.network.inference import Prompts
from lit_loss.network.isolation import entries_to_probe, has_hugging_face_model
from lit_loss.network.reference import place_beside
from lit_loss.network.traces import leaving_no_trace
from lit_loss.network.view import Network, overrides
from lit_loss.network.wrapping import runs_as_hugging_face_model
from lit_loss.parallel.placement import is_sharded
from lit_loss.window.objective import step_of
from lit_loss.window.prepare import Window, ranks_of
from lit_loss.window.step import Step

Agree = Callable[[Tensor], Tensor]  # the maximum over the ranks that must make the same passes

_OPTION = "probe_denoiser"
_LAYOUTS = (Check.PADDING, Check.DOCUMENTS)  # which are checked once some batch has them
_FROZEN = "In the frozen reference: "
_OPT_OUT = f"If this is intended, set {_OPTION}=False."


class ProbingMixin(NoiseHooks):
    """A base of ``MaskedDiffusionMixin``.

    Args:
        probe_denoiser: With False, the network is not tested for what it sees: the tokens to its right, and none of
            its answers, other documents or padding.
    """

    _has_probe = True
    _scores_its_batches = True  # False for an objective that samples from them, and is probed when it does
    # By the use of the network. TorchScript would try to compile the class of an annotation.
    _agendas = cast(dict[Any, Agenda] | None, None)

    # A module that was written before the option may use its name. That attribute or argument stays the module's own.
    def __init__(self, *args: Any, probe_denoiser: bool | Any = None, **kwargs: Any) -> None:
        given, is_passed_on = probe_denoiser, is_wrapped_argument(_OPTION, type(self))
        # Under its own name, since a wrapped class's `save_hyperparameters` reads this frame too.
        probe_denoiser, _ = share_option(_OPTION, type(self), given, args)
        super().__init__(*args, **kwargs, **({_OPTION: given} if is_passed_on and given is not None else {}))
        if is_passed_on:
            return
        if given is not None and not isinstance(given, bool):
            raise ValueError(f"{_OPTION} must be True or False, but is {given!r}.")
        if hasattr(type(self), _OPTION) or hasattr(self, _OPTION):
            self._has_probe = given is not False
        elif given is not None or not is_used_by(type(self).__mro__, _OPTION):
            self.probe_denoiser = given is not False

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._agendas = None  # the weights or the network may be others by now

    # In a window, the probe runs before the first step. So it is in no compiled graph, and a step pays nothing for it.

    def _survey_window(self, batches: list[Any]) -> Any:
        agenda = self._agenda("window")
        layouts = _layouts_in(self._readable(batches), agenda.open) if agenda and self._scores_its_batches else set()
        return (*(super()._survey_window(batches) or ()), *(check in layouts for check in _LAYOUTS))

    def _agree_on_window(self, survey: tuple[Any, ...], batches: list[Any], window: Window) -> None:
        super()._agree_on_window(survey[: -len(_LAYOUTS)], batches, window)
        agenda, run = self._agenda("window"), current_run(trainer_of(self))
        if agenda is None or not self._scores_its_batches:
            return
        if not (window.is_training or self._is_token_step("test_step" if self.trainer.testing else "validation_step")):
            return  # the step may score other rows than these, so it probes by itself
        use = Use(step=Step(None, sequence_mesh=None if run is None else run.engine.sequence_mesh))
        if not (due := agenda.due(self._checks(use) | set(compress(_LAYOUTS, survey[-len(_LAYOUTS) :])))):
            return

        def example() -> Mapping[str, Any]:
            chosen = max(batches, key=lambda batch: _merit(self._readable([batch]), due))
            moved = chosen if run is None else run.engine.transfer(copy.deepcopy(chosen))
            parts = [mapping_of(self, part) for part in self.token_batches(moved)]
            return HostBatch(max(parts, key=lambda part: _merit([part], due)), self).batch

        def probe() -> str | None:
            warn, reference = ranks_of(window).warn, self._reference_to_probe()
            fault = self._probe(agenda, due, example, use, window.max, warn)
            if fault or not isinstance(reference, ProbingMixin) or (own := reference._agenda("window")) is None:
                return fault
            place_beside(reference, self)
            if checks := due & own.open:
                fault = reference._probe(own, checks, example, Use(), window.max, lambda text: warn(_FROZEN + text))
            return fault and _FROZEN + fault

        if fault := probe() if run is None else run.engine.call_inside(probe):
            raise ValueError(fault)

    def _reference_to_probe(self) -> nn.Module | None:
        """A frozen module that scores the same rows. It is probed whenever this one is."""
        return None

    # Otherwise it runs before a call's first pass, where all the ranks of a sharded network must meet.

    def _probe_for_scoring(self, batch: Mapping[str, Any]) -> None:
        step = step_of(self)
        use = Use(step=None if step is None else Step(None, sequence_mesh=step.sequence_mesh))
        self._probe_in_call(use, partial(_layouts_in, [batch]), lambda: HostBatch(batch, self).batch)

    def _probe_for_sampling(self, prompts: Prompts, inputs: Mapping[str, Any], *, may_fuse: bool) -> None:
        def example() -> Mapping[str, Any]:
            batch_of = prompts.batcher(Network(self), inputs, self.device, sees_padding=True, may_fuse=may_fuse)
            # A block model may stop long before the rows are full, so it need not be able to take them whole.
            length = None if self.block_size is None else int(prompts.lengths.max()) + 2 * self.block_size
            return batch_of(prompts.ids[:, :length])

        layouts = partial(_layouts_in, [{"input_ids": prompts.ids, "attention_mask": prompts.kept}])
        self._probe_in_call(Use(is_sampling=True, may_fuse=may_fuse), layouts, example)

    @torch.compiler.disable
    def _probe_in_call(
        self,
        use: Use,
        layouts_among: Callable[[Collection[Check]], set[Check]],
        example: Callable[[], Mapping[str, Any]],
    ) -> None:
        """One rank may call an unsharded network by itself, so no other is asked, and the windows learn nothing."""
        agenda = self._agenda((use.is_sampling, use.may_fuse, self.block_size, self.shift_logits))
        if agenda is None or self.device.type == "meta":
            return
        agree: Agree = torch.clone
        due = agenda.due(self._checks(use) | layouts_among(agenda.open))
        if dist.is_initialized() and is_sharded(self):
            agree = partial(_max_over_all, device=self.device)
            due = set(compress(Check, agree(torch.tensor([float(check in due) for check in Check], device="cpu"))))
        if due and (fault := self._probe(agenda, due, example, use, agree, partial(warnings.warn, stacklevel=1))):
            if (step := step_of(self)) is None:
                raise ValueError(fault)
            step.errors.append(ValueError(fault))

    def _probe(
        self,
        agenda: Agenda,
        due: set[Check],
        example: Callable[[], Mapping[str, Any]],
        use: Use,
        agree: Agree,
        warn: Callable[[str], None],
    ) -> str | None:
        """Make the checks, and warn of what fails. If a Hugging Face model is refused, return the error's text."""
        if any(map(nn.parameter.is_lazy, (*self.parameters(), *self.buffers()))):
            return None  # the first real pass must be the one that draws those weights

        def agreed(*values: float) -> list[float]:
            return agree(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

        trainer = trainer_of(self)
        is_training = self.training and torch.is_grad_enabled()
        if trainer is not None and trainer.state.status == "running":
            is_training = trainer.state.fn == "fit"  # its sanity check comes first
        with leaving_no_trace(self):
            trials = None
            with suppress(Exception):  # not a token batch; if it should be, the step or the call will say so
                trials = Trials(Rows(self, self._made_up(use, due) or example(), use))
            if agreed(trials is None)[0] or trials is None:
                agenda.note(due, ())
                return None
            found = Differences(*agreed(*trials.measure(due)))
            if is_leak(found, Check.PADDING):
                found = found._replace(padding=min(found.padding, *agreed(trials.without_padding())))
            updates = 0 if trainer is None else trainer.global_step
            decided = verdicts(found, due, needs_right=self.block_size != 1, updates=updates)
            faults = {check: fault for check, fault in decided.items() if fault is not None}
            may_refuse = any(is_grave(*item, is_training=is_training) for item in faults.items())
            is_refused = (
                may_refuse
                and has_hugging_face_model(self)
                and not agreed(not runs_as_hugging_face_model(self, trials.run_once))[0]
            )
        if found.has_failed and not agenda.has_warned_of_error:
            agenda.has_warned_of_error = True
            cause = "an error on another rank" if trials.error is None else repr(trials.error)
            warn(
                f"The denoiser could not be probed for what it sees, because of {cause}. The probe calls it in "
                f"evaluation mode, outside the step, with every target masked. To skip it, set {_OPTION}=False."
            )
        if is_refused:  # and all stays due, since the user may mend the model and call again
            return " ".join([*faults.values(), _OPT_OUT])
        agenda.note(due, decided)
        for fault in faults.values():
            warn(f"{fault} {_OPT_OUT}")
        return None

    def _agenda(self, use: Any) -> Agenda | None:
        """None if the probe is turned off."""
        if not self._has_probe or getattr(self, _OPTION, None) is False:
            return None
        self._agendas = self._agendas or {}
        return self._agendas.get(use) or self._agendas.setdefault(use, Agenda())

    def _checks(self, use: Use) -> set[Check]:
        """Those that apply whatever the layout."""
        applies = {
            Check.CONTEXT: True,
            Check.ANSWERS: not use.is_sampling,
            Check.BLOCK_MASK: self.block_size is not None,
            Check.POSITIONS: self.block_size is not None and not use.is_sampling,
        }
        return {check for check, flag in applies.items() if flag}

    def _made_up(self, use: Use, due: set[Check]) -> Mapping[str, Any] | None:
        """The shipped networks take any rows, so short ones will do. A user's gets what it is about to get anyway."""
        if overrides(self, "forward", "hidden_states", "token_logits", "denoise"):
            return None
        return made_up_batch(self, use, is_padded=Check.PADDING in due, is_packed=Check.DOCUMENTS in due)


def probe_for_sampling(module: nn.Module, prompts: Prompts, inputs: Mapping[str, Any], *, may_fuse: bool) -> None:
    if isinstance(module, ProbingMixin):
        module._probe_for_sampling(prompts, inputs, may_fuse=may_fuse)


def _layouts_in(batches: Iterable[Mapping[str, Any]], among: Collection[Check]) -> set[Check]:
    """Whether any of the batches is padded, and whether any is packed."""
    found = set()
    for entries in filter(None, map(entries_to_probe, batches if any(check in among for check in _LAYOUTS) else ())):
        mask, positions = entries.get("attention_mask"), entries.get("position_ids")
        if Check.PADDING in among and mask is not None and not mask.all():
            found.add(Check.PADDING)
        is_asked = Check.DOCUMENTS in among and positions is not None
        if is_asked and number_documents(entries["position_ids"], None if mask is None else mask != 0).any():
            found.add(Check.DOCUMENTS)
    return found


def _merit(parts: Iterable[Mapping[str, Any]], due: set[Check]) -> tuple[int, int]:
    """Rows tell more if they have the layouts in question, and if they are long."""
    parts = list(parts)
    return len(_layouts_in(parts, due)), max((part["input_ids"].shape[-1] for part in parts), default=0)


def _max_over_all(values: Tensor, device: torch.device) -> Tensor:
    dist.all_reduce(values := values.to(device, copy=True), dist.ReduceOp.MAX)
    return values.cpu()
