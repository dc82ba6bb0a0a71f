from tests.pipeline.conftest import no_thread_is_given_up_on, store, writable

__all__ = ["no_thread_is_given_up_on", "store", "writable"]
