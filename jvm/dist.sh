#!/usr/bin/env bash
# Puts the jars of the wheel in dist/, with their POMs and sources, into the repository dist/maven.
set -euo pipefail
version=$1
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

jar xf "$root"/dist/spark_gpu_arbiter-"$version"-*.whl
mkdir sources
cp -r "$root"/jvm/src/main/{java,scala}/. "$root/LICENSE" sources
jar cf sources.jar -C sources .
for scala in 2.12 2.13; do
  sed "s/@SCALA@/$scala/; s/@VERSION@/$version/" "$root/jvm/published.pom" >published.pom
  mvn -B -q org.apache.maven.plugins:maven-deploy-plugin:3.1.3:deploy-file -DpomFile=published.pom \
    -Dfile="gpu_arbiter/jars/spark-gpu-arbiter_$scala.jar" -Dsources=sources.jar \
    -Durl="file://$root/dist/maven"
done
