AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  mammo-ray: a private encrypted bucket, an image repository, roles for the head and the workers, and a
  network that nothing on the internet can reach. The stack's name is the Ray cluster's name.

Parameters:
  MachineImage:
    Description: An Ubuntu image with Docker, NVIDIA's driver 580 or later and container toolkit, and the AWS CLI.
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id

Resources:
  # Storage

  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      OwnershipControls:
        Rules: [{ObjectOwnership: BucketOwnerEnforced}]
      LifecycleConfiguration:
        Rules:
          # A pre-empted worker can leave half a checkpoint, which is billed but not listed.
          - Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OnlyOverTls
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: {Bool: {aws:SecureTransport: "false"}}

  Repository:
    Type: AWS::ECR::Repository
    Properties:
      EmptyOnDelete: true

  # Roles

  NodePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Read the bucket, write its results but not its sources, and pull the image.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject]
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
          - Effect: Allow
            Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource:
              - !Sub ${Bucket.Arn}/datasets/*
              - !Sub ${Bucket.Arn}/runs/*
              - !Sub ${Bucket.Arn}/scores/*
          - Effect: Allow
            Action: [ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: !GetAtt Repository.Arn
          - Effect: Allow
            Action: ecr:GetAuthorizationToken
            Resource: "*"

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref NodePolicy]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref NodePolicy]
      Policies:
        - PolicyName: autoscale-this-cluster
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Look
                Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes]
                Resource: "*"
              - Sid: StartOnlyInThisNetwork
                Effect: Allow
                Action: ec2:RunInstances
                Resource:
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::image/${MachineImage}
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/${SubnetA}
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/${SubnetB}
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Nodes}
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/ray-autoscaler*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
              - Sid: StartOnlyThisClustersNodes
                Effect: Allow
                Action: ec2:RunInstances
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition: {StringEquals: {aws:RequestTag/ray-cluster-name: !Ref AWS::StackName}}
              - Sid: TagAtLaunch
                Effect: Allow
                Action: ec2:CreateTags
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Sid: ManageOnlyThisClustersNodes
                Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: !Ref AWS::StackName}}
              - Sid: GiveWorkersTheirRole
                Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt WorkerRole.Arn
              - Sid: FirstSpotRequestOfAnAccount
                Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref HeadRole]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref WorkerRole]

  # Network: nodes have no public address. They reach S3 directly, and EC2, ECR and the model hub by NAT.

  Network:
    Type: AWS::EC2::VPC
    Properties:
      CidrBlock: 10.83.0.0/16
      EnableDnsHostnames: true

  # Two zones, because spot GPUs often run out in one.
  SubnetA:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Network
      CidrBlock: 10.83.0.0/20
      AvailabilityZone: !Select [0, !GetAZs ""]

  SubnetB:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Network
      CidrBlock: 10.83.16.0/20
      AvailabilityZone: !Select [1, !GetAZs ""]

  NodeRoutes:
    Type: AWS::EC2::RouteTable
    Properties:
      VpcId: !Ref Network

  SubnetARoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref SubnetA, RouteTableId: !Ref NodeRoutes}

  SubnetBRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref SubnetB, RouteTableId: !Ref NodeRoutes}

  RouteToS3:
    Type: AWS::EC2::VPCEndpoint
    Properties:
      VpcId: !Ref Network
      ServiceName: !Sub com.amazonaws.${AWS::Region}.s3
      RouteTableIds: [!Ref NodeRoutes]

  RouteToNat:
    Type: AWS::EC2::Route
    Properties: {RouteTableId: !Ref NodeRoutes, DestinationCidrBlock: 0.0.0.0/0, NatGatewayId: !Ref Nat}

  Nat:
    Type: AWS::EC2::NatGateway
    DependsOn: GatewayAttachment
    Properties: {SubnetId: !Ref NatSubnet, AllocationId: !GetAtt NatAddress.AllocationId}

  NatAddress:
    Type: AWS::EC2::EIP
    Properties: {Domain: vpc}

  NatSubnet:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Network
      CidrBlock: 10.83.255.0/28
      AvailabilityZone: !Select [0, !GetAZs ""]

  NatRoutes:
    Type: AWS::EC2::RouteTable
    Properties:
      VpcId: !Ref Network

  NatSubnetRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref NatSubnet, RouteTableId: !Ref NatRoutes}

  RouteToGateway:
    Type: AWS::EC2::Route
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: !Ref NatRoutes, DestinationCidrBlock: 0.0.0.0/0, GatewayId: !Ref Gateway}

  Gateway:
    Type: AWS::EC2::InternetGateway

  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: !Ref Network, InternetGatewayId: !Ref Gateway}

  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Ray nodes. Open only to each other, and to SSH from the tunnel.
      VpcId: !Ref Network
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, SourceSecurityGroupId: !Ref TunnelGroup}

  NodesToEachOther:
    Type: AWS::EC2::SecurityGroupIngress
    Properties: {GroupId: !Ref Nodes, IpProtocol: "-1", SourceSecurityGroupId: !Ref Nodes}

  # The only way in. AWS opens it to callers whose own credentials allow ec2-instance-connect:OpenTunnel.
  Tunnel:
    Type: AWS::EC2::InstanceConnectEndpoint
    Properties:
      SubnetId: !Ref SubnetA
      SecurityGroupIds: [!Ref TunnelGroup]
      PreserveClientIp: false

  TunnelGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The SSH tunnel to Ray nodes.
      VpcId: !Ref Network
      SecurityGroupEgress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !GetAtt Network.CidrBlock}

# cluster/fill_aws.py puts these into cluster/aws.yaml.
Outputs:
  Cluster: {Value: !Ref AWS::StackName}
  Region: {Value: !Ref AWS::Region}
  Bucket: {Value: !Ref Bucket}
  Registry: {Value: !Sub "${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}"}
  Image: {Value: !Sub "${Repository.RepositoryUri}:latest"}
  MachineImage: {Value: !Ref MachineImage}
  HeadProfile: {Value: !GetAtt HeadProfile.Arn}
  WorkerProfile: {Value: !GetAtt WorkerProfile.Arn}
  SubnetA: {Value: !Ref SubnetA}
  SubnetB: {Value: !Ref SubnetB}
  SecurityGroup: {Value: !Ref Nodes}
  Tunnel: {Value: !Ref Tunnel}
