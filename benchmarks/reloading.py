"""Memory over rounds of loading, generating and unloading through exllamav3's interface, with every object kept."""

import argparse
import gc

from memory import gpu_mib, host_mib

from exllamav3 import Cache, Config, Generator, Model, Tokenizer
from exllamav3.generator import Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--cache-tokens", type=int, default=8192)
    args = parser.parse_args()

    def usage() -> str:
        on_gpu = f"{gpu_mib(args.device):.1f}" if args.device != "cpu" else "-"
        return f"{host_mib():>14.1f}{on_gpu:>14}"

    config = Config.from_directory(args.folder)
    tokenizer = Tokenizer.from_config(config)
    kept = []
    gc.disable()  # Nothing may depend on a collection.
    print(f"{'MiB':<6}{'host, loaded':>14}{'GPU, loaded':>14}{'host, after':>14}{'GPU, after':>14}")
    for number in range(1, args.rounds + 1):
        model = Model.from_config(config)
        cache = Cache(model, args.cache_tokens)
        model.load(args.device)
        generator = Generator(model, cache, tokenizer)
        generator.enqueue(Job(tokenizer.encode("Once upon a time"), max_new_tokens=8))
        while generator.num_remaining_jobs():
            generator.iterate()
        loaded = usage()
        model.unload()
        kept.append((model, cache, generator))
        print(f"{number:<6}{loaded}{usage()}", flush=True)


if __name__ == "__main__":
    main()
