from trelliq._turns.turn import Part, Text


class Parser:
    calls = 0

    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def finish(self) -> list[Part]:
        return []
