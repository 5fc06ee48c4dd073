"""Prices a model call, from the config or else from the list that comes with genai-prices. Nothing is fetched."""

from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.metadata import version

from agentdebug.config import config
from agentdebug.config.prices import PriceConfig
from checkpoints.history.usage import Usage

_SELF_HOSTED = ("ollama", "huggingface", "llamacpp")


def cost_of(usage: Usage, when: datetime | None) -> float | None:
    """Returns what a call cost in US dollars, at the prices of its time. Returns None for an unknown model."""
    if price := _configured(usage.model):
        fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        parts = (
            (fresh, price.input),
            (usage.cached_tokens, price.cache_read),
            (usage.cache_write_tokens, price.cache_write),
            (usage.output_tokens, price.output),
        )
        return sum(tokens * (price.input if dollars is None else dollars) for tokens, dollars in parts) / 10**6
    if not (listed := _listed(usage.model, usage.provider)):
        return None
    import genai_prices  # it takes a fifth of a second to load, and most commands price nothing

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens or None,
        cache_write_tokens=usage.cache_write_tokens or None,
        cache_write_1h_tokens=usage.cache_write_1h_tokens or None,
    )
    tier = {"service_tier": usage.tier} if usage.tier else None
    found = genai_prices.calc_price(
        counts, listed[0], provider_id=listed[1], genai_request_timestamp=when, price_context=tier
    )
    return float(found.total_price)


def _configured(model: str) -> PriceConfig | None:
    prices = config().prices
    return prices.get(model) or next((price for name, price in prices.items() if fnmatchcase(model, name)), None)


@lru_cache(maxsize=1000)
def _listed(model: str, provider: str) -> tuple[str, str] | None:
    """Returns the names under which genai-prices knows a model and its provider."""
    if not model or provider in _SELF_HOSTED:  # someone who sells a model of that name is not who ran it
        return None
    import genai_prices

    # A gateway is called with OpenAI's client, whatever model it serves.
    model = model.removeprefix("models/")
    for seller in (provider or None, None, "openrouter" if "/" in model else "aws" if "." in model else None):
        try:
            return model, genai_prices.calc_price(genai_prices.Usage(), model, provider_id=seller).provider.id
        except LookupError:
            continue
    return None


def stamp() -> str:
    """Returns text that changes when any price may have."""
    return f"{_list_version()} {config().prices}"


@cache
def _list_version() -> str:
    return version("genai-prices")
