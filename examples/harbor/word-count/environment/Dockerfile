FROM debian:12-slim
COPY --chmod=755 tally /opt/tools/bin/tally
# Debian's /etc/profile resets PATH in a login shell. The solution needs this line to outlast it.
ENV PATH=/opt/tools/bin:$PATH
WORKDIR /app
RUN echo "fork pause fork resume snapshot fork pause" > text.txt
