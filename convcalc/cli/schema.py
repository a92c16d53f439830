"""`convcalc schema`."""


def schema() -> None:
    """Print the JSON Schema of specs, for completion in editors.

    \b
      convcalc schema > convcalc.schema.json
    """
    import json

    from convcalc.readers.spec.schema import schema as spec_schema

    print(json.dumps(spec_schema(), indent=1))
