from .fake_card import card

__all__ = ["card"]
