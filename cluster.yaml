# A Ray cluster for phasesplit on AWS: a CPU head, and separate prefill and decode pools of GPUs.
# Run `ray up cluster.yaml` from the root of this checkout. docs/cluster.md has the full steps.
# This file passes Ray's schema check, but has not been launched on a cloud. Check prices and
# quotas first.
# The placement group must exist: docs/cluster.md creates it.
# For Llama-3-70B, use each line marked "70B:" in place of the line above it.
cluster_name: phasesplit
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # One zone, because AWS bills traffic between zones, and KV is 128 KiB a token for an 8B model.
  availability_zone: us-west-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # The head runs the router and the job. It advertises no CPUs, so Ray places no worker on it.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      # AWS's Ubuntu image with the NVIDIA driver and a C compiler. Replace this with an image id
      # before `ray up`, as docs/cluster.md shows. The head's default IAM role may lack permission
      # to look the name up.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # Each node keeps its own copy of the weights.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}

  # Each node has one L40S. Prefill is compute-bound, so an H100 suits it better, but p5.4xlarge
  # is sold on demand in few regions. The `prefill` resource only labels the pool. A worker takes
  # one GPU for each of its tensor-parallel ranks.
  prefill:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1, prefill: 1}
    # 70B: resources: {CPU: 192, GPU: 8, prefill: 1}
    node_config:
      InstanceType: g6e.4xlarge
      # 70B: InstanceType: p5.48xlarge
      # Outside a cluster placement group, EC2 limits each TCP connection to 5 Gbit/s.
      Placement: &group {GroupName: phasesplit}
      ImageId: *image
      BlockDeviceMappings: *disk

  # Decode is memory-bound, so each node has one L40S, which has more KV memory for its price.
  decode:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1, decode: 1}
    # 70B: resources: {CPU: 96, GPU: 8, decode: 1}
    node_config:
      InstanceType: g6e.4xlarge
      # 70B: InstanceType: p4de.24xlarge
      Placement: *group
      ImageId: *image
      BlockDeviceMappings: *disk

# The package's sources are copied to every node, and installed there. They are listed one by one
# because `ray up` hashes every file under a mount, even those that it does not copy, like .venv.
file_mounts:
  ~/phasesplit/pyproject.toml: pyproject.toml
  ~/phasesplit/constraints.txt: constraints.txt
  ~/phasesplit/README.md: README.md
  ~/phasesplit/LICENSE: LICENSE
  ~/phasesplit/phasesplit: phasesplit
  ~/phasesplit/phasesplit_app: phasesplit_app
  ~/phasesplit/router: router
  ~/phasesplit/prefill_worker: prefill_worker
  ~/phasesplit/decode_worker: decode_worker
rsync_exclude: ["**/__pycache__"]

setup_commands:
  # Automatic updates at first boot hold apt's locks for a while. `install` can wait for its lock,
  # but `update` cannot, so it is retried for 10 minutes.
  - for try in $(seq 120); do sudo apt-get update && break; [ $try = 120 ] && exit 1; sleep 5; done
  - sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv python3-dev
  - python3 -m venv ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
  - ~/venv/bin/pip install --constraint ~/phasesplit/constraints.txt ~/phasesplit

# The autoscaler calls AWS from the head.
head_setup_commands:
  - ~/venv/bin/pip install boto3

# RAY_JOB_STOP_WAIT_TIME_S: by default `ray job stop` kills a job after 3 s, but `serve` needs up
# to 60 s to finish its requests.
# RAY_worker_niceness: by default Ray runs actors at a low CPU priority.
# The dashboard listens only on loopback. `ray dashboard cluster.yaml` opens a tunnel to it.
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
