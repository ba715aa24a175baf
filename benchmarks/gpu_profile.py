"""Where a GPU's time goes, by kernel and launch shape. It needs PyTorch, which binds the CUDA profiler."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any


def trace(work: Callable[[], object]) -> list[dict[str, Any]]:
    import torch.profiler

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorder:
        work()
    with tempfile.TemporaryDirectory() as folder:
        recorder.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]


def overlap(work: Callable[[], object]) -> float:
    """Of the stretches of 50 ms in which any kernel starts, the share in which those of two queues do."""
    queues = defaultdict(set)
    for event in trace(work):
        if event["cat"] == "kernel":
            queues[event["ts"] // 50_000].add(event["args"]["stream"])
    return sum(len(each) > 1 for each in queues.values()) / len(queues)


def profile(title: str, work: Callable[[], object], lines: int = 22) -> None:
    """Kernels overlap, so each is charged with the time from the end of the one before to its own."""
    events = trace(work)
    spent, last_end = defaultdict(list), min(event["ts"] for event in events)
    for event in sorted(events, key=lambda event: event["ts"] + event["dur"]):
        name = re.sub(r"void |strata::gpu::|\(anonymous namespace\)::", "", event["name"]).split("(")[0]
        grid = "x".join(map(str, event["args"].get("grid", ())))
        if event["ts"] - last_end > 10:
            spent[f"idle before {name}"].append(event["ts"] - last_end)
            last_end = event["ts"]
        spent[f"{name} {grid}"].append(event["ts"] + event["dur"] - last_end)
        last_end = event["ts"] + event["dur"]
    total = sum(map(sum, spent.values()))
    print(f"{title}: {total / 1000:.1f} ms and {len(events)} launches")
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1]))[:lines]:
        share, mean = sum(times) / total, sum(times) / len(times)
        print(f"  {name:<40}{len(times):7} x{mean:9.1f} us{share:7.1%}")
