"""What the plain transformers scripts share."""

import inspect

from transformers import DynamicCache


def past(model, layers=()):
    """A cache of (keys, values) by layer, under the keyword that this version of transformers reads."""
    cache = DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values  # shared, not copied
    known = inspect.signature(inspect.unwrap(model.forward)).parameters
    return {"cache" if "cache" in known else "past_key_values": cache}


def write(decoder, ids, **inputs):
    keyword = past(decoder)
    decoder(ids, **inputs, **keyword)
    return [(layer.keys, layer.values) for layer in next(iter(keyword.values())).layers]


def masking(layer, mask):
    """Give one layer a mask of its own, until the returned hook is removed."""
    return layer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
    )
