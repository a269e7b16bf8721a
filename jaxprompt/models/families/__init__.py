"""The supported model families, keyed by Hugging Face's `model_type`."""

from jaxprompt.models.families import deberta, generative, masked, modernbert
from jaxprompt.models.families.family import Family, Unsupported

__all__ = ["FAMILIES", "Family", "Unsupported"]

FAMILIES: dict[str, Family] = masked.FAMILIES | modernbert.FAMILIES | deberta.FAMILIES | generative.FAMILIES
