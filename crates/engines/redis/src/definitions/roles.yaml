  roles:
    - {name: primary, updatePriority: 2, isExclusive: true}
    - {name: secondary, updatePriority: 1}
  lifecycleActions:
    # The driver reports a new role at once; the period is only a backstop.
    roleProbe:
      periodSeconds: 30
      exec: {command: [/ashlar/bin/ashlar-agent, driver, role]}
    switchover:
      exec: {command: [/ashlar/bin/ashlar-agent, driver, switchover]}
