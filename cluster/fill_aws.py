"""Print aws.yaml with the names of a deployed infra/aws.yaml filled in.

aws cloudformation describe-stacks --stack-name mammo-ray | python cluster/fill_aws.py > my-cluster.yaml
"""

import json
import sys
from pathlib import Path
from string import Template

if __name__ == "__main__":
    (stack,) = json.load(sys.stdin)["Stacks"]
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}
    # `$RAY_HEAD_IP` stays, for the workers' shell.
    print(Template(Path(__file__).with_name("aws.yaml").read_text()).safe_substitute(outputs), end="")
