# ansible-playbook -i INVENTORY shardguard.yml -e shardguard_stage=report
# The variables are in roles/shardguard/defaults/main.yml.
- name: Roll out shardguard
  hosts: "{{ shardguard_hosts | default('all') }}"
  become: true
  roles: [shardguard]
