# A name server and a sync pair, with TLS and access keys on. Run ./make-secrets first.
#
# From this host:                   . secrets/operator.env
# From a container on its network:  the same, with NAMESRV_ADDR=namesrv1:9876

x-server: &server
  image: ${MRMQ_IMAGE:-mini-rocketmq}
  restart: unless-stopped

x-mounts:
  - &secrets "${MRMQ_SECRETS:-./secrets}/servers:/etc/mrmq/secrets:ro"
  - &settings "./broker.conf:/etc/mrmq/broker.conf:ro"

services:
  namesrv1:
    <<: *server
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    command: >-
      nameserver --listen 0.0.0.0:9876 --metrics-address 0.0.0.0:9464 --access-file /etc/mrmq/secrets/keys.toml
      --tls-certificate /etc/mrmq/secrets/server.pem --tls-key /etc/mrmq/secrets/server.key
      --tls-ca /etc/mrmq/secrets/ca.pem
    ports: ["127.0.0.1:9876:9876"]
    volumes: [*secrets]
  broker-a:
    <<: *server
    command: >-
      broker -c /etc/mrmq/broker.conf --listen 0.0.0.0:10911 --role sync-master
      --set brokerIP1=broker-a --set publishedAddress=127.0.0.1:10911
    ports: ["127.0.0.1:10911:10911"]
    volumes: [*secrets, *settings, "broker-a:/var/lib/mrmq"]
    depends_on: [namesrv1]
  broker-a-s:
    <<: *server
    command: >-
      broker -c /etc/mrmq/broker.conf --listen 0.0.0.0:10911 --role slave
      --set brokerIP1=broker-a-s --set publishedAddress=127.0.0.1:10912
    ports: ["127.0.0.1:10912:10911"]
    volumes: [*secrets, *settings, "broker-a-s:/var/lib/mrmq"]
    depends_on: [namesrv1]

volumes:
  broker-a:
  broker-a-s:
