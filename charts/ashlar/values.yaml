# The image of the operator and its agent, by the name under which your nodes pull it. Required.
image: ""

# Names of Secrets to pull images with. The operator's pods and the databases' get them, each from its own namespace.
imagePullSecrets: []

# Where new pods pull from instead, such as {docker.io: mirror.example.com/hub}. The longest match counts.
registryMirrors: {}

# The namespaces to work in, besides the operator's own. They must exist. Empty means all.
watchNamespaces: []

# Set by `ashlar adopt --only`, while KubeBlocks runs the other namespaces.
adoptedNamespaces: []

clusterDomain: cluster.local

# clusters does what KubeBlocks and RabbitMQ's cluster operator do, and topology what its Messaging Topology Operator does.
controllers: [clusters, topology]

# The HashiCorp Vault that holds the logins of RabbitmqClusters and SchemaReplications.
vault:
  # Such as https://vault.vault.svc:8200. Empty means that there is none.
  address: ""
  # The role and the path of the Kubernetes auth method that the operator logs in with.
  role: messaging-topology-operator
  authPath: auth/kubernetes
  # The audience that the role expects. If it is set, Vault gets a token that the API server does not accept.
  audience: ""
  # The namespace in Vault Enterprise.
  namespace: ""
  # A Secret in the operator's namespace, whose key ca.crt holds Vault's private CA.
  caSecretName: ""
  # The namespaces that may use a secret whose custom metadata has no ashlar.dev/allowed-namespaces. "*" means all.
  allowedNamespaces: []

# The built-in engines to install. The default is all of them: the chart that `ashlar chart` writes lists them here.
engines:

# Lets the operator give add-ons' pods any right that their definitions' policyRules ask for, and so any right at all.
# Built-in engines need none. Without a value, `ashlar install` turns it on if an installed add-on has policyRules.
addOnRoles:

# One leads, and the others stand by on other nodes.
replicas: 2

# PodMonitors for the operator and the engines, with labels that your Prometheus selects. Their CRD must exist.
podMonitor:
  enabled: false
  labels: {}

# These three go to the operator's pods as they are.
resources:
  requests: {cpu: 50m, memory: 64Mi}
nodeSelector: {}
tolerations: []
