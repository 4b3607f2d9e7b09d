import os

collect_ignore_glob = [] if os.environ.get("RONDEL_TEST_DIFFERENTIAL") else ["test_*.py"]
