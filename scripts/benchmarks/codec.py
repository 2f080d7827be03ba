"""The wire codec's speed on one core and its error, on heavy-tailed values, beside hivemind's 8-bit quantizer."""

import timeit

import numpy as np
import torch

from benchmarks.support.report import report
from dalle_collab.replica.layout import Layout
from dalle_collab.swarm.averaging.wire import Wire
from tests.support.stock import Uniform8BitQuantization, extract


def measure(name, values, encode, decode):
    data = encode()
    encoding, decoding = (min(timeit.repeat(call, number=1, repeat=3)) for call in (encode, lambda: decode(data)))
    error = float(np.linalg.norm(decode(data) - values) / np.linalg.norm(values))
    return {
        "codec": name,
        "encode GB/s": values.nbytes / encoding / 1e9,
        "decode GB/s": values.nbytes / decoding / 1e9,
        "error": error,
    }


def measure_ours(values, bits):
    wire, decoded = Wire(Layout({"values": (len(values), 1)}), bits), np.zeros_like(values)

    def decode(data):
        wire.decode(data, b"seed", decoded)
        return decoded

    return measure(f"{bits}-bit", values, lambda: wire.encode(values, b"seed"), decode)


def main():
    torch.set_num_threads(1)
    values, stock = np.random.default_rng(0).standard_t(3, 2**25).astype(np.float32), Uniform8BitQuantization()
    rows = [measure_ours(values, bits) for bits in (8, 4, 2)]
    slowest = min(row[key] for row in rows for key in ("encode GB/s", "decode GB/s"))
    tensor = torch.from_numpy(values)
    rows.append(
        measure("hivemind 8-bit", values, lambda: stock.compress(tensor, None), lambda d: extract(stock, d).numpy())
    )
    report(rows, slowest_gb_per_s=slowest)


if __name__ == "__main__":
    main()
