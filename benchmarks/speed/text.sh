#!/bin/sh
# Unpacks dictionaries, manuals and Linux's C files from Debian 12's packages into a folder.
set -eu
mkdir -p "$1"
cd "$1"
apt-get download dict-foldoc dict-freedict-deu-eng dict-freedict-eng-deu dict-freedict-jpn-eng \
    dict-gcide dict-wn linux-doc-6.1 linux-source-6.1 perl-doc python3.11-doc
for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
done
tar --extract --file usr/src/linux-source-6.1.tar.xz --wildcards '*.c'
rm usr/src/linux-source-6.1.tar.xz
