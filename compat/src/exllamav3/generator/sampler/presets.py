"""Common lists of steps."""

from collections.abc import Mapping

from exllamav3.generator.sampler.custom import (
    EVERYTHING,
    CustomSampler,
    SS_AdaptiveP,
    SS_Argmax,
    SS_Base,
    SS_LogitBias,
    SS_MinP,
    SS_PresFreqP,
    SS_RepP,
    SS_Sample,
    SS_Temperature,
    SS_TopK,
    SS_TopP,
)


class DefaultSampler(CustomSampler):
    def __init__(self) -> None:
        super().__init__([SS_MinP(0.08), SS_Temperature(0.8), SS_Sample()])


class ArgmaxSampler(CustomSampler):
    def __init__(self) -> None:
        super().__init__([SS_Argmax()])


class CategoricalSampler(CustomSampler):
    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__([SS_Temperature(temperature), SS_Sample()])


GreedySampler = ArgmaxSampler
GumbelSampler = CategoricalSampler


class TopKSampler(CustomSampler):
    def __init__(self, top_k: int, temperature: float = 1.0) -> None:
        super().__init__([SS_Temperature(temperature), SS_TopK(top_k), SS_Sample()])


class TopPSampler(CustomSampler):
    def __init__(self, top_p: float, temperature: float = 1.0, temperature_last: bool = False) -> None:
        super().__init__([*_with_temperature([SS_TopP(top_p)], temperature, temperature_last), SS_Sample()])


class AdaptivePSampler(CustomSampler):
    def __init__(self, min_p: float = 0.08, target: float = 0.5, decay: float = 0.9) -> None:
        super().__init__([SS_MinP(min_p), SS_AdaptiveP(target, decay)])


class ComboSampler(CustomSampler):
    """Biases, penalties, temperature, min-p, top-k and top-p. A temperature of 0 or a top_k of 1 is greedy."""

    def __init__(
        self,
        rep_p: float = 1.0,
        freq_p: float = 0.0,
        pres_p: float = 0.0,
        rep_sustain_range: int = EVERYTHING,
        rep_decay_range: int = 0,
        temperature: float = 1.0,
        min_p: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        temp_last: bool = False,
        adaptive_target: float = 1.0,
        adaptive_decay: float = 0.9,
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        steps: list[SS_Base] = [
            SS_LogitBias(logit_bias or {}),
            SS_RepP(rep_p, rep_sustain_range, rep_decay_range),
            SS_PresFreqP(pres_p, freq_p, rep_sustain_range, rep_decay_range),
        ]
        if temperature == 0 or top_k == 1:
            steps.append(SS_Argmax())
        else:
            steps += _with_temperature([SS_MinP(min_p), SS_TopK(top_k), SS_TopP(top_p)], temperature, temp_last)
            steps.append(SS_Sample() if adaptive_target == 1 else SS_AdaptiveP(adaptive_target, adaptive_decay))
        super().__init__(steps)


def _with_temperature(steps: list[SS_Base], temperature: float, last: bool) -> list[SS_Base]:
    return [*steps, SS_Temperature(temperature)] if last else [SS_Temperature(temperature), *steps]
