"""Which Transformers class a checkpoint loads as, and where the text model lies within it."""

from collections import Counter
from typing import Any

import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from align.stored.reward_head import HEAD_MARK


def language_model_class(config: Any) -> Any:
    """Return the auto class that loads it to write text, with any other towers that it has. None if there is none."""
    own_code = getattr(config, "auto_map", {})
    if "AutoModelForCausalLM" in own_code:
        return transformers.AutoModelForCausalLM
    if "AutoModelForImageTextToText" in own_code:
        return transformers.AutoModelForImageTextToText
    text_only = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if text_only is not None and text_only.__name__ in (config.architectures or ()):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return None if text_only is None else transformers.AutoModelForCausalLM


def is_classifier(config: Any) -> bool:
    """Whether it gives scores: it is a stock sequence classifier, or a trunk with align's head."""
    is_stock = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return is_stock or getattr(config, HEAD_MARK, False)


def has_stock_scorer(config: Any) -> bool:
    """Whether Transformers, or the model's own code, has a sequence classifier that suits these weights.

    The classifier of BERT or BART does not suit a decoder that was made of one: it reads the first token, or wants an
    encoder.
    """
    if "AutoModelForSequenceClassification" in getattr(config, "auto_map", {}):
        return True
    kind = type(config)
    usually_an_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    usually_has_an_encoder = kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    is_a_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if is_a_decoder and (usually_an_encoder or usually_has_an_encoder):
        return False
    return kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def body(stock: Any) -> Any:
    """Return the part of a model that takes token ids and gives the last hidden states."""
    head = stock.get_output_embeddings()
    if head is None:
        return stock.base_model
    embedding = stock.get_input_embeddings()
    part = stock
    while _holds(part, head):
        part = next(child for child in part.children() if _holds(child, embedding))
    return part


def text_modules(stock: Any) -> dict[str, nn.Module]:
    """Return the modules of its text model by their paths, without the head, any other tower, or what joins those."""
    text = body(stock)
    text_config = stock.config.get_text_config()
    embedding = stock.get_input_embeddings()
    models = [module for module in text.modules() if isinstance(module, transformers.PreTrainedModel)]
    own = [model for model in models if type(model.config) is type(text_config)]
    if text_config is not stock.config:
        text = next((model for model in own if _holds(model, embedding)), text)
    towers = [model for model in models if model not in own and not _holds(model, embedding)]
    inside = set(text.modules()).difference(*(tower.modules() for tower in towers))
    return {path: module for path, module in stock.named_modules() if module in inside}


def text_layers(stock: Any) -> list[nn.Module]:
    """Return the text model's layers. Where Transformers does not mark them, they are its longest list of modules."""
    modules = text_modules(stock).values()
    marked: list[nn.Module] = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    lists = [list(module) for module in modules if isinstance(module, nn.ModuleList)]
    return marked or max(lists, key=len, default=[])


def text_weights(stock: Any) -> set[nn.Parameter]:
    """Return the weights of the text model and of its output layer."""
    weights = {weight for module in text_modules(stock).values() for weight in module.parameters(recurse=False)}
    outside = set(stock.parameters()) - set(body(stock).parameters())
    if stock.config.get_text_config() is stock.config:
        return weights | outside  # an output layer may have several parts
    head = stock.get_output_embeddings()
    return weights | (outside if head is None else set(head.parameters()))


def tied_weights(stock: Any) -> set[nn.Parameter]:
    """Return the weights that several modules share."""
    users = Counter(weight for module in stock.modules() for weight in module.parameters(recurse=False))
    return {weight for weight, count in users.items() if count > 1}


def head_names(classifier: Any) -> list[str]:
    """Return the names of the weights that a classifier has on top of its trunk, an encoder's pooler among them."""
    inside = set(body(classifier).parameters())
    return [name for name, weight in classifier.named_parameters() if weight not in inside or ".pooler." in name]


def without_towers(name: str) -> str:
    """Return the name that a weight of a multimodal model has in the class for its text model alone."""
    return name.replace("language_model.", "", 1)


def path_of(part: nn.Module, model: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is part)


def _holds(module: nn.Module, part: nn.Module) -> bool:
    return any(each is part for each in module.modules())
