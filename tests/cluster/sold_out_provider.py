"""A cloud without spare machines, for Ray's autoscaler to load."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class SoldOut(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **options):
        raise NodeLaunchException("InsufficientInstanceCapacity", "There is no spot capacity.", None)
