"""Runs many files in a peer, in a child process, since a peer aborts on some that it lacks."""

import multiprocessing
import os

import numpy as np


def litert_runner(module, resolver):
    def run(content, inputs, _):
        interpreter = module.Interpreter(
            model_content=content, experimental_op_resolver_type=module.OpResolverType[resolver]
        )
        details = interpreter.get_input_details()
        for detail, array in zip(details, inputs, strict=True):
            if -1 in detail["shape_signature"]:
                interpreter.resize_tensor_input(detail["index"], np.shape(array))
        interpreter.allocate_tensors()
        for detail, array in zip(details, inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]

    return run


def micro_runner(module):
    def run(content, inputs, output_count):
        interpreter = module.Interpreter.from_bytes(content, arena_size=4 << 20)
        for number, array in enumerate(inputs):
            interpreter.set_input(array, number)
        interpreter.invoke()
        return [interpreter.get_output(number) for number in range(output_count)]

    return run


def run_all(run, jobs):
    """For each file with its inputs and count of outputs: the outputs, or the text of a failure."""
    context, results = multiprocessing.get_context("fork"), []

    def serve(sender):
        import faulthandler

        faulthandler.disable()
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for job in jobs[len(results) :]:
            try:
                sender.send(run(*job))
            except Exception as error:
                sender.send(str(error))

    while len(results) < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=serve, args=(sender,))
        child.start()
        sender.close()
        try:
            while len(results) < len(jobs):
                results.append(receiver.recv())
        except EOFError:
            results.append("the process died")
        child.join()
        receiver.close()
    return results


def verdict(result, expected, steps=0, tolerance=1e-4):
    """What is wrong with a peer's result, if anything."""
    if isinstance(result, str):
        return f"fails: {result}"
    for got, wanted in zip(result, expected, strict=True):
        if got.dtype != wanted.dtype or (got.shape != wanted.shape and got.size + wanted.size != 2):
            return f"wrong: {got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        if wanted.dtype.kind in "fc":
            most = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            if not np.allclose(got, wanted, 0, most, equal_nan=True):
                return f"wrong: by {np.abs(got - wanted).max():.3g} of {most / tolerance:.3g}"
        elif not np.array_equal(got.ravel(), wanted.ravel()):
            if wanted.dtype.kind not in "iu":
                return "wrong: other elements"
            gap = np.abs(got.ravel().astype(object) - wanted.ravel().astype(object)).max()
            if gap > steps:
                return f"wrong: by {gap} steps"
    return None
