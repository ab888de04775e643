"""CPU seconds to compile and profile layers of Llama 3 8B from shapes on pim, for one layer and for 32.

python -m benchmarks.pim_layers [--tokens 1] [--spelling list|scan|onnx|written-out]
"""

import argparse

import kernellang as kl
from benchmarks import llama
from benchmarks.cpu_time import timed


def seconds(spelling, sizes, layers, tokens):
    model, *sample = llama.SPELLINGS[spelling](sizes, layers, tokens, 1)
    return timed(lambda: kl.profile(kl.compile(model, *sample, target=kl.target("pim", channels=128), cores=1)))[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--spelling", choices=llama.SPELLINGS, default="list")
    asked = parser.parse_args()
    seconds(asked.spelling, llama.Sizes(64, 64, 2, 1, 32), 1, 8)  # loads the libraries
    one, many = (seconds(asked.spelling, llama.LLAMA_8B, layers, asked.tokens) for layers in (1, 32))
    print(f"1 layer: {one:.2f} s; 32 layers: {many:.2f} s, {many / one:.1f} times as much")
