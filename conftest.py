import os

# Ray reads this when it is imported, which the test modules do before any fixture runs.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
