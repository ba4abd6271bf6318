"""Spares Triton's interpreter two kinds of work that change no result."""

import dataclasses
import functools


@functools.cache
def streamline():
    from triton.runtime import interpreter

    # It repeats all integer arithmetic in 64 bits, for an assertion that it then drops because `debug` is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language anew at every call of a helper. Once a launch for each module does the same.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
