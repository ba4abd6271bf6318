from tests.recipes.conftest import one_thread as one_thread
