"""How large is a context as kernels load? It is the card's use less what the allocator holds."""

from gpu_check import driver, steps
from gpu_check.worker import Worker


def check_cupy(bench):
    side = 64 if bench.rehearsal else 2048
    stages = {
        "first_allocation": (steps.keep, 2),
        "cublas": (steps.use, "multiply", side),
        "cufft": (steps.use, "transform", side),
    }
    _measure(bench, "cupy", stages)


def check_torch(bench):
    stages = {
        "first_allocation": (steps.keep, 2),
        "cublas": (steps.use, "multiply", 64 if bench.rehearsal else 2048),
        "cudnn": (convolve, 16 if bench.rehearsal else 224),
        # The second shape is that of BERT's base model.
        "transformer": (infer, *((2, 64, 4, 8) if bench.rehearsal else (12, 768, 12, 512))),
    }
    _measure(bench, "torch", stages)


def _measure(bench, library, stages):
    default_mb, worker = bench.context_mb, Worker()
    bench.note(context_size_mb=default_mb)
    worker(steps.load, library)
    worker(driver.use_context)
    bench.note(bare_mb=bench.card.used_mb())
    worker(steps.use, "start")
    for stage, call in stages.items():
        bench.expect(worker(*call), f"{stage} gave a wrong result")
        context_mb = bench.card.used_mb() - worker(steps.use, "held_mb")
        bench.note(**{f"after_{stage}_mb": context_mb})
    bench.expect(context_mb <= default_mb, f"it passes the default contextSize, {default_mb}m")


def convolve(side):
    import torch

    layer = torch.nn.Conv2d(3, 64, kernel_size=7, stride=2).cuda()
    with torch.inference_mode():
        return bool(layer(torch.randn(8, 3, side, side).cuda()).cpu().isfinite().all())


def infer(layers, width, heads, tokens):
    """One forward pass of an encoder with random weights."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(
        width, heads, 4 * width, activation="gelu", batch_first=True
    )
    model = torch.nn.TransformerEncoder(layer, layers).eval().cuda()
    with torch.inference_mode():
        return bool(model(torch.randn(8, tokens, width).cuda()).cpu().isfinite().all())
