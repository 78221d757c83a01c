# Backup methods as an add-on would write them, for the engine in ../store.
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: ActionSet
metadata: {name: __NS__-files}
spec:
  backupType: Full
  env: [{name: DATA_DIR, value: /data}]
  parametersSchema:
    openAPIV3Schema: {type: object, properties: {note: {type: string}}}
  backup:
    withParameters: [note]
    preBackup:
      - exec: {command: [sh, -c, echo prepared >>/data/hooks]}
    backupData:
      image: $(IMAGE)
      runOnTargetPodNode: true
      command:
        - sh
        - -ec
        - |
          export PATH=$PATH:$DP_DATASAFED_BIN_PATH DATASAFED_BACKEND_BASE_PATH=$DP_BACKUP_BASE_PATH
          [ "$note" != fail ] || { echo junk | datasafed push - junk; touch "$DP_BACKUP_INFO_FILE.exit"; exit 0; }
          [ "$DP_DB_PASSWORD" = "$PASSWORD" ]
          [ "$(wget -q -O - "http://$DP_DB_HOST:$DP_DB_PORT/")" = "$DP_TARGET_POD_NAME" ]
          tar -C "$DATA_DIR" -c letter hooks | datasafed push -z zstd-fastest - "$DP_BACKUP_NAME.tar.zst"
          size=$(datasafed stat / | awk '/TotalSize/ {print $2}')
          echo "{\"totalSize\": \"$size\", \"extras\": [{\"note\": \"$note\"}]}" >"$DP_BACKUP_INFO_FILE"
  restore:
    prepareData:
      image: $(IMAGE)
      command:
        - sh
        - -ec
        - |
          export PATH=$PATH:$DP_DATASAFED_BIN_PATH DATASAFED_BACKEND_BASE_PATH=$DP_BACKUP_BASE_PATH
          sleep "${HOLD:-0}"
          datasafed pull -d zstd-fastest "$DP_BACKUP_NAME.tar.zst" - | tar -C "$DATA_DIR" -x
          cp /dp_downward/status_extras "$DATA_DIR/extras"
    postReady:
      - exec: {command: [sh, -c, echo restored >>/data/hooks]}
      - job:
          image: $(IMAGE)
          command: [sh, -ec, 'wget -q -O - "http://$DP_DB_HOST:$DP_DB_PORT/hooks" | grep restored']
---
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: ActionSet
metadata: {name: __NS__-increment}
spec:
  backupType: Incremental
  backup:
    backupData:
      image: local/busybox:1
      command:
        - sh
        - -ec
        - |
          export PATH=$PATH:$DP_DATASAFED_BIN_PATH DATASAFED_BACKEND_BASE_PATH=$DP_BACKUP_BASE_PATH
          echo "after $DP_PARENT_BACKUP_NAME" | datasafed push - step
  restore:
    prepareData:
      image: local/busybox:1
      command:
        - sh
        - -ec
        - |
          export PATH=$PATH:$DP_DATASAFED_BIN_PATH DATASAFED_BACKEND_BASE_PATH=$DP_BACKUP_ROOT_PATH
          for name in $(echo "$DP_ANCESTOR_INCREMENTAL_BACKUP_NAMES" | tr , ' ') "$DP_BACKUP_NAME"; do
            datasafed pull "$name/step" - >>/data/letter
          done
---
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: ActionSet
metadata: {name: __NS__-log}
spec:
  backupType: Continuous
  env: [{name: DP_TIME_FORMAT, value: "2006-01-02 15:04:05 MST"}]
  backup:
    backupData:
      image: local/busybox:1
      syncProgress: {enabled: true, intervalSeconds: 5}
      command:
        - sh
        - -ec
        - |
          trap exit TERM
          start=$(date -u +%FT%TZ)
          while sleep 1; do
            echo "{\"totalSize\": \"1\", \"timeRange\": {\"start\": \"$start\", \"end\": \"$(date -u +%FT%TZ)\"}}" >"$DP_BACKUP_INFO_FILE"
          done
  restore:
    prepareData:
      image: local/busybox:1
      command: [sh, -ec, 'echo "until $DP_RESTORE_TIME on $DP_BASE_BACKUP_NAME" >>/data/letter']
---
apiVersion: dataprotection.kubeblocks.io/v1alpha1
kind: BackupPolicyTemplate
metadata: {name: __NS__-store}
spec:
  compDefs: [__NS__-store]
  backoffLimit: 0
  target: {role: primary, account: admin}
  backupMethods:
    - name: files
      actionSetName: __NS__-files
      env:
        - name: IMAGE
          valueFrom:
            versionMapping:
              - {serviceVersions: ["2."], mappedValue: "local/busybox:none"}
              - {serviceVersions: ["1."], mappedValue: "local/busybox:1"}
      targetVolumes: &volumes
        volumeMounts: [{name: data, mountPath: /data}]
    - {name: increment, actionSetName: __NS__-increment, compatibleMethod: files, targetVolumes: *volumes}
    - {name: log, actionSetName: __NS__-log, targetVolumes: *volumes}
