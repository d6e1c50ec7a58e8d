# Ray's launcher on AWS: a small head, and spot workers that scale from zero.
# fill_aws.py replaces the names in braces with the outputs of infra/aws.yaml. See docs/cluster.md.
cluster_name: ${Cluster}
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: ${Region}
  use_internal_ips: true
  # Terminate rather than stop: a node's disk has held patients' pictures.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
  ssh_proxy_command: >-
    aws ec2-instance-connect open-tunnel --region ${Region}
    --instance-connect-endpoint-id ${Tunnel} --private-ip-address %h

docker:
  image: ${Image}
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536
    - --env AWS_DEFAULT_REGION=${Region}
    # The arguments of a bare `ray job submit jobs/mstl.py`. {job} becomes mstl or cbam.
    - >-
      --env MAMMO_RAY_JOB_ARGS='--data mammograms=s3://${Bucket}/datasets/mammograms
      --data cells=s3://${Bucket}/datasets/cells --out s3://${Bucket}/runs/{job}'

head_node_type: head
available_node_types:
  # Holds the driver, each trial's controller and the prepared inputs. It offers no CPU, so no fit lands on it.
  head:
    resources: {CPU: 0}
    node_config:
      <<: &every-node
        ImageId: ${MachineImage}
        SubnetIds: ["${SubnetA}", "${SubnetB}"]
        SecurityGroupIds: ["${SecurityGroup}"]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
      InstanceType: r6i.xlarge
      IamInstanceProfile: {Arn: "${HeadProfile}"}

  # It offers no CPU either, so that work which needs no GPU never starts one.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 0, GPU: 1}
    docker:
      # Ray adds only --runtime=nvidia, which by itself gives the container no card. In the image, this
      # variable would show Kubernetes pods the cards that they were not given.
      worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all]
    node_config:
      <<: &spot-worker
        <<: *every-node
        IamInstanceProfile: {Arn: "${WorkerProfile}"}
        InstanceMarketOptions: {MarketType: spot}
      InstanceType: g5.xlarge

  # For ingests, and for studies with resources.device=cpu.
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8}
    node_config:
      <<: *spot-worker
      InstanceType: m6i.2xlarge

initialization_commands:
  - aws ecr get-login-password --region ${Region} | docker login --username AWS --password-stdin ${Registry}

# The image has everything. Left out, these would install a nightly Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
