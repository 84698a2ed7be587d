# For servers without an operator. Give it after values.yaml.
# It needs what `claimward init DIR --mode config --kubernetes --replicas 3` writes.
config:
  patch:
    - {op: add, path: /auth$include, value: ../nats-operator/auth.conf}
    # The resolver is enabled only for its volume claim, which holds claimward's store.
    - {op: remove, path: /resolver}
