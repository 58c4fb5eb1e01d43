# Starts the hosts of cluster.nodes or cluster.hostfile through ssh.
name: ssh
