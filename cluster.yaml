# A Ray cluster for phasesplit on AWS: a CPU head, and separate prefill and decode pools of GPUs.
# From the root of this checkout: `ray up cluster.yaml`. docs/cluster.md goes on from there.
# It passes Ray's schema, but has not been launched on a cloud. Check prices and quotas first.
cluster_name: phasesplit
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # Runs the router and the job. With no CPU to offer, it never gets a worker.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      # AWS's Ubuntu image with the NVIDIA driver and a C compiler. Pin it to an id before
      # `ray up`, as docs/cluster.md shows: Ray's default role for the head may not look it up.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # Each node keeps its own copy of the weights.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}

  # Prefill is bound by compute: one H100 a node. `prefill` marks the pool, and a node takes as
  # many workers as it has GPUs.
  prefill:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1, prefill: 1}
    node_config:
      InstanceType: p5.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

  # Decode is bound by memory: one L40S a node, which gives more room for KV at the price.
  decode:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1, decode: 1}
    node_config:
      InstanceType: g6e.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

# This checkout goes to every node, and is what gets installed.
file_mounts:
  ~/phasesplit: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]

setup_commands:
  # The first boot's own updates hold apt's lock for a while.
  - sudo apt-get -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv python3-dev
  - python3 -m venv ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
  - ~/venv/bin/pip install --constraint ~/phasesplit/constraints.txt ~/phasesplit

# The autoscaler calls AWS from the head.
head_setup_commands:
  - ~/venv/bin/pip install boto3

# `ray job stop` kills a job after 3 s unless told otherwise, and `serve` drains for up to 60.
# Ray would otherwise run its actors at a low priority.
# The dashboard stays on loopback: `ray dashboard cluster.yaml` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_JOB_STOP_WAIT_TIME_S=70 RAY_worker_niceness=0
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_worker_niceness=0
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
