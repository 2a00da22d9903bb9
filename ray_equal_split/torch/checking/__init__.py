"""The one check of a model: does it keep sequences apart, and how is its loss weighted?

No model is trusted for its class or its config, since users wrap and patch them. `running` runs a
model without changing it, `isolation` and `loss` each answer one question, and `verdict` turns the
answers into a collator. Whatever cannot be established counts as failed.
"""
