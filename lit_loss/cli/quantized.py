"""Refusing a quantized model under an engine that cannot hold it, before the module is built and reads its weights."""

from pydoc import locate

from jsonargparse import Namespace
from lightning.pytorch.strategies import StrategyRegistry

from lit_loss.models.hugging_face.precision import check_engine_before_loading


def check_quantized_model(config: Namespace) -> None:
    if not (arguments := config.get("model.init_args.from_pretrained_kwargs")):
        return
    given = config.trainer.strategy
    if isinstance(given, str):
        strategy = StrategyRegistry[given]["strategy"] if given in StrategyRegistry else None
    else:
        strategy = locate(given.class_path)  # which the parser has imported already
    if isinstance(strategy, type):
        check_engine_before_loading(strategy, arguments)
