"""ONNX Runtime, as tests use it. Its wheels send usage data unless they are told not to."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def onnx_runtime(model, feeds):
    """Returns its results for each feed, with the graph run as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False  # which trusts the names of sizes
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]
