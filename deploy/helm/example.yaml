# The least that the chart needs, and one agent.
image:
  repository: registry.example.com/lazaret
publicUrl: https://hub.example.com
database:
  url: postgres://lazaret@postgres.example.com/lazaret
  passwordSecret: lazaret-database
keys:
  secret: lazaret-keys
hub:
  config: |
    [agents.words]
    description = "Counts the words of a message."
    command = ["sh", "/agent/words.sh"]
    files = "/etc/lazaret/agents/words"
  files:
    agents/words/words.sh: |
      wc -w
networkPolicy:
  partners:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress}
  database:
    - to: [{ipBlock: {cidr: 10.0.8.0/24}}]
      ports: [{port: 5432}]
